"""Diagnoses a job from its logs and RAS output, by what their lines prove and no more.

`check.py` is the way in. `standings` says where each rank was, `timeouts` and `links` what follows
from that, `failures` what ranks and NCCL reported themselves, and `ras` what RAS shows.

A rank is at fault only for something that was seen of it. One that may be, as a silent one, is a
suspect: its lines may be missing, or the launcher may have ended it before its own timeout.
"""

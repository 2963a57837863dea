"""A tensor-parallel server, whose first rank hands requests out. It runs on any device."""

import contextlib
import queue
import threading
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

import commlens

PREFILL_S, DECODE_S = 0.06, 0.02


@dataclass(frozen=True)
class Server:
    gaps_s: tuple[float, ...]  # before each request
    marks_idle: bool = False
    names_regions: bool = False
    slow_prefill_s: float = 0  # on rank 1
    stuck: tuple[int, str] | None = None  # a rank, and what it is stuck in during the last request
    tokens: int = 5

    def __call__(self, rank, device="cpu", compute=time.sleep):
        inbox = queue.Queue()
        for number in range(len(self.gaps_s)):
            if rank == 0:
                threading.Timer(self.gaps_s[number], inbox.put, [16 + number]).start()
            with commlens.idle() if self.marks_idle else contextlib.nullcontext():
                prompt = torch.tensor([inbox.get() if rank == 0 else 0], device=device)
                dist.broadcast(prompt, 0)
                length = int(prompt)
            is_last = number == len(self.gaps_s) - 1
            for token in range(self.tokens):
                name = "generation" if token else "context"
                with commlens.region(name) if self.names_regions else contextlib.nullcontext():
                    if is_last and token == 2 and self.stuck == (rank, "queue"):
                        queue.Queue().get()
                    compute(DECODE_S if token else PREFILL_S + self.slow_prefill_s * rank)
                    hidden = torch.ones(1, 1 if token else length, 64, device=device)
                    dist.all_reduce(hidden)
                    hidden.sum().item()
            if is_last and self.stuck == (rank, "detokenize"):
                detokenize()
        dist.broadcast(torch.zeros(1, dtype=torch.int64, device=device), 0)


def detokenize():
    time.sleep(600)

"""What `check` and `report` make of the lines that NCCL prints under NCCL_DEBUG=INFO."""

import shutil

import pytest

import commlens
from support import cli
from support.drawn_logs import FOLDER
from support.logs import NCCL_VERSIONS, PREFIXES, nccl_debug_lines, signalled_line, timeout_lines


def set_up(ranks=range(8), prefix="", **options):
    return [
        prefix.format(rank=rank) + line
        for rank in ranks
        for line in nccl_debug_lines(rank, **options)
    ]


def stuck(ranks, op="BROADCAST"):
    return [line for rank in ranks for line in timeout_lines(rank, op=op, seq=3)]


def save(directory, lines):
    (path := directory / "job.log").write_text("\n".join(lines) + "\n")
    return path


def check(directory, lines):
    return commlens.load(save(directory, lines)).check()


def link_of(finding):
    return finding.link and (finding.link.rank, finding.link.peer)


@pytest.mark.parametrize(
    ("version", "prefix"),
    [*((each, "none") for each in NCCL_VERSIONS), *(("2.27.7", each) for each in PREFIXES)],
)
def test_the_link_at_which_a_broadcast_stopped(tmp_path, version, prefix):
    result = check(tmp_path, set_up(version=version, prefix=PREFIXES[prefix]) + stuck(range(4, 8)))
    [finding] = result.findings
    assert (finding.kind, finding.field, finding.ranks) == ("stalled", "network", ())
    assert (link_of(finding), finding.hosts) == ((3, 4), ("node0", "node1"))
    assert "(NET/IB/0/GDRDMA)" in finding.message and not result.warnings
    assert [(each.host, each.pid) for each in result.processes[3:5]] == [
        ("node0", 4103),
        ("node1", 4104),
    ]


def test_set_up_lines_that_come_again_far_later_change_nothing(tmp_path):
    lines = [*set_up(range(4)), "x" * 2**21, *set_up(), *stuck(range(4, 8))]
    again = check(tmp_path, lines).findings
    assert again == check(tmp_path, set_up() + stuck(range(4, 8))).findings
    assert link_of(again[0]) == (3, 4)


def test_the_link_follows_the_ring_and_not_the_ranks_numbers(tmp_path):
    ring = [0, 3, 2, 1, 9, 8, 11, 10, 6, 5, 4, 7]
    [finding] = check(
        tmp_path, set_up(range(12), hosts=3, rings=[ring]) + stuck(range(4, 8))
    ).findings
    assert (link_of(finding), finding.hosts) == ((10, 6), ("node1", "node2"))


def test_no_link_is_named_without_evidence_for_it(tmp_path):
    def judged(lines):
        [finding] = check(tmp_path, lines).findings
        return finding.kind, finding.ranks, link_of(finding)

    assert judged(set_up() + stuck(range(1, 8))) == ("missing", (), None)  # the root may be absent
    assert judged(set_up(range(4, 8)) + stuck(range(4, 8))) == (
        "stalled",
        (),
        None,
    )  # one host's log
    assert judged(set_up() + stuck(range(4, 8), "ALLREDUCE")) == ("missing", (), None)
    finished = [signalled_line(rank, 3, 3) for rank in range(3)]
    late = [*finished, signalled_line(3, 2, 2), *stuck(range(4, 8))]
    assert judged(set_up() + late) == ("missing", (3,), None)


def test_all_ranks_of_several_hosts_in_one_op_point_to_the_network(tmp_path):
    [finding] = check(tmp_path, set_up() + stuck(range(8), "ALLREDUCE")).findings
    assert (finding.kind, finding.field, finding.ranks) == ("stalled", "network", ())


def test_the_ranks_of_subgroups_are_not_taken_for_global_ones(tmp_path):
    pair = set_up(range(2), hosts=1, gpus=2)
    result = check(tmp_path, pair + [line.replace("node0", "node1") for line in pair] + stuck([0]))
    assert not result.processes and "doesn't say how many ranks" in result.warnings[-1]


@pytest.mark.parametrize(
    "warning",
    [
        "net_ib.cc:1295 NCCL WARN NET/IB : Got completion from peer 10.0.0.2<4711> with error 12",
        "net_ib.cc:2451 NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4711> with status=12",
        "p2p.cc:707 (ncclIbTest) NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4711> with "
        "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0)",
    ],
)
def test_a_failed_transfer_is_the_networks_unless_its_peer_had_died(tmp_path, warning):
    lines = [*set_up(), f"node0:4103:6000 [3] transport/{warning}", *stuck([0, 1], "ALLREDUCE")]
    [finding] = check(tmp_path, lines).findings
    assert (finding.field, finding.ranks, finding.hosts) == ("network", (), ("node0",))
    assert "with 10.0.0.2" in finding.message and "rank 3" in finding.message
    [finding] = check(tmp_path, ["[rank4]: ValueError: no labels", *lines]).findings
    assert finding.ranks == (4,)


def test_lines_that_ran_together_make_no_second_host(tmp_path):
    lines = set_up(range(4), hosts=1, network="Socket")
    result = check(tmp_path, [*lines, lines[2] + lines[3], "loss 2.71" + lines[2]])
    assert "from 1 host," in result.all_clear and not result.warnings


def test_hosts_that_share_no_traffic_get_no_warning_of_sockets(tmp_path):
    lines = set_up(range(4), hosts=1, network="Socket")
    result = check(tmp_path, lines + [line.replace("node0", "node1") for line in lines])
    assert "from 2 hosts" in result.all_clear and not result.warnings


def test_a_set_up_that_no_rank_finished(tmp_path):
    lines = [line for line in set_up(range(7)) if "START" in line]
    [finding] = check(tmp_path, lines).findings
    assert (finding.kind, finding.ranks, finding.suspects) == ("missing", (), (7,))


SETTING = "node0:4100:5200 [0] NCCL INFO {} set by environment to 1."
SLOW = {
    "found no InfiniBand device on node0, node1": set_up(network="Socket", gdr=False),
    "as NCCL_IB_DISABLE=1 is set": [
        SETTING.format("NCCL_IB_DISABLE"),
        *set_up(network="Socket", gdr=False),
    ],
    "no GPUDirect RDMA on node1,": set_up(range(4)) + set_up(range(4, 8), gdr=False),
    "2.27.7 on node0; 2.30.7 on node1": set_up(range(4)) + set_up(range(4, 8), version="2.30.7"),
    "IB on node0; AWS Libfabric on node1": set_up(range(4))
    + set_up(range(4, 8), network="AWS Libfabric"),
    "through host memory (SHM)": [
        line.replace("P2P/IPC/read", "SHM/direct/direct") for line in set_up()
    ],
}


@pytest.mark.parametrize("words", SLOW)
def test_what_slows_a_job_is_a_warning_and_no_hang(tmp_path, words):
    result = check(tmp_path, SLOW[words])
    [warning] = result.warnings
    assert words in warning and not result.findings


@pytest.mark.parametrize("version", NCCL_VERSIONS)
def test_a_healthy_set_up_gets_no_warning(tmp_path, version):
    one_host = set_up(range(4), hosts=1, network="Socket", version=version)
    for lines in (set_up(version=version), one_host):
        result = check(tmp_path, lines)
        assert (result.findings, result.warnings) == ((), ())
        assert "no timeout or crash" in result.all_clear


def test_report_takes_a_log_beside_records(tmp_path):
    records = shutil.copytree(
        FOLDER.with_name("format-3"), tmp_path / "run", ignore=shutil.ignore_patterns("*.jsonl")
    )
    alone = commlens.load(records).report()
    log = save(tmp_path, set_up(network="Socket", gdr=False))
    text = cli.commlens_cli("report", records, log).stdout
    assert "NCCL uses TCP sockets between hosts" in text and "left out" not in text
    shutil.move(log, records)
    beside = commlens.load(records).report()
    assert beside.ops == alone.ops and any("(from job.log)" in each for each in beside.warnings)


def test_a_log_gives_dumps_their_hosts(tmp_path):
    dumps = sorted((FOLDER / "nccl-absent").glob("dump_*"))
    [finding] = commlens.load(*dumps, save(tmp_path, set_up(range(4), gpus=2))).check().findings
    assert (finding.ranks, finding.hosts) == ((2,), ("node1",))

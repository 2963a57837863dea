"""`commlens watch` on a real job, scraped by a real Prometheus on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request

import psutil
import pytest
import torch
import torch.distributed as dist

from support import cli
from support.ranks import start_job, wait_until

RULES = cli.ROOT / "examples/alerts.yml"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is missing")


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def started(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))
    stack.callback(process.terminate)
    return process


def start_prometheus(stack, directory, target):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    configuration = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "train", "static_configs": [{"targets": [target]}]}],
    }
    (directory / "prometheus.yml").write_text(json.dumps(configuration))
    options = [f"--web.listen-address={address}", "--config.file=prometheus.yml"]
    options += ["--storage.tsdb.path=data"]
    started(stack, "prometheus", *options, cwd=directory, stderr=subprocess.DEVNULL)

    def query(expression):
        with contextlib.suppress(OSError):
            answer = get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
            return json.loads(answer)["data"]["result"]

    return query


@needs_prometheus
def test_a_job_gets_slower_and_deadlocks_while_prometheus_scrapes(hook_built, tmp_path):
    def job(rank):
        def augment():
            time.sleep(0.06)

        other, weight = dist.new_group([0, 1]), torch.nn.Parameter(torch.ones(1))
        optimizer, flag = torch.optim.SGD([weight], lr=0.1), torch.zeros(1)
        while not flag:
            time.sleep(0.04)
            if rank == 1 and (tmp_path / "slow").exists():
                augment()
            weight.sum().backward()
            flag += (tmp_path / "hang").exists()
            dist.all_reduce(flag)
            optimizer.step()
        dist.barrier(group=other if rank else None)

    def told(kind):
        lines = (tmp_path / "told").read_text().splitlines() if (tmp_path / "told").exists() else []
        return [each for each in map(json.loads, lines) if each["kind"] == kind]

    options = ["--listen=0", "--textfile=job.prom", "--on-finding=cat >>told", "--stuck-after=600"]
    with contextlib.ExitStack() as stack:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        watch = started(stack, cli.COMMLENS, "watch", "out", *options, cwd=tmp_path, **pipes)
        url = watch.stderr.readline().split()[-1]
        [listening] = psutil.Process(watch.pid).net_connections()
        assert listening.laddr.ip == "127.0.0.1" and "commlens_job_running 0.0" in get(url)
        query = start_prometheus(stack, tmp_path, urllib.parse.urlparse(url).netloc)
        processes, _ = stack.enter_context(start_job(job, 2, {"COMMLENS_DIR": tmp_path / "out"}))
        stack.callback(lambda: [process.kill() for process in processes])

        wait_until(lambda: query("commlens_step > 60 and commlens_step_seconds > 0.04"))
        assert query('commlens_ranks{state="running"} == 2')
        (tmp_path / "slow").touch()
        [slower] = wait_until(
            lambda: [each for each in told("slower_step") if each["after_s"] > 0.09]
        )
        assert "Rank 1 " in slower["message"] and "augment" in slower["message"]
        [host] = wait_until(lambda: query("commlens_host_slowdown_cost_seconds > 0.04"))
        assert host["metric"]["host"] == os.uname().nodename
        wait_until(lambda: query('ALERTS{alertname="StepSlower"}'))
        assert not query('ALERTS{alertname="JobHangs"}')

        (tmp_path / "hang").touch()
        wait_until(lambda: query('ALERTS{alertname="JobHangs", alertstate="firing"}'))
        assert len(wait_until(lambda: told("deadlock"))) == 1
        cli.run("promtool", "check", "metrics", input=(tmp_path / "job.prom").read_text())
        watch.terminate()
        assert "deadlock: " in watch.stdout.read() and watch.wait() == 0


@needs_prometheus
def test_the_rules_are_valid():
    assert "7 rules found" in cli.run("promtool", "check", "rules", RULES).stdout


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--listen=http", "is not a port"),
        ("--textfile=none/job.prom", "can't be written"),
        ("--textfile=.", "won't be overwritten"),
        ("--once", "does not exist"),
    ],
)
def test_bad_options_get_a_message(tmp_path, option, complaint):
    assert complaint in cli.commlens_cli("watch", "out", option, cwd=tmp_path, status=2).stderr

"""`commlens watch` on a real job, scraped by a real Prometheus on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import time
import urllib.parse
import urllib.request

import psutil
import pytest
import torch
import torch.distributed as dist

from support import cli
from support.ranks import free_ports, start_job, wait_until

RULES = cli.ROOT / "examples/alerts.yml"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is missing")


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def started(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))
    stack.callback(process.terminate)
    return process


def start_prometheus(stack, directory, *targets):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    configuration = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "train", "static_configs": [{"targets": targets}]}],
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
        assert "Straggler: rank 1 " in slower["message"] and "augment" in slower["message"]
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
    assert "8 rules found" in cli.run("promtool", "check", "rules", RULES).stdout


@needs_prometheus
def test_only_a_sure_finding_pages_and_only_for_its_own_job(tmp_path):
    def job(directory, hung, sure, findings):
        values = {f'commlens_hung{{directory="{directory}"}}': hung}
        values[f'commlens_hung_for_good{{directory="{directory}"}}'] = sure
        for (kind, suspected), count in findings.items():
            labels = f'directory="{directory}", kind="{kind}", suspected="{suspected}"'
            values[f"commlens_findings{{{labels}}}"] = count
        return [{"series": name, "values": f"{value}x60"} for name, value in values.items()]

    series = [
        *job("checkpoint", 1, 0, {("missing", "true"): 1, ("mismatch", "false"): 1}),
        *job("stalled-disk", 0, 0, {("dead", "true"): 1}),
        *job("deadlock", 1, 1, {("deadlock", "false"): 1}),
        *job("killed", 0, 0, {("dead", "false"): 1}),
    ]
    paged = [
        {"labels": f'{{alertname="{name}", directory="{directory}"}}', "value": 1}
        for name, directory in [("JobHangs", "deadlock"), ("RankDied", "killed")]
    ]
    query = 'count by (alertname, directory) (ALERTS{severity="critical"})'
    checks = [{"expr": query, "eval_time": "59m", "exp_samples": paged}]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    cli.run("promtool", "test", "rules", tmp_path / "test.yml")


def test_the_textfiles_of_two_jobs_share_no_series(tmp_path):
    series = []
    for name in ("a", "b"):
        shutil.copytree(cli.ROOT / "tests/fixtures/format-2", tmp_path / name)
        cli.commlens_cli("watch", name, "--once", f"--textfile={name}.prom", cwd=tmp_path)
        lines = (tmp_path / f"{name}.prom").read_text().splitlines()
        series.append({line.rpartition(" ")[0] for line in lines if line[0] != "#"})
    assert f'commlens_hung{{directory="{tmp_path / "a"}"}}' in series[0]
    assert len(series[0]) == len(series[1]) and series[0].isdisjoint(series[1])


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

"""The commands of the Kubernetes recipe, in namespaces that stand in for its pods."""

import re
from pathlib import Path

import yaml

import commlens
from support import cli
from support.hosts import cluster
from support.ranks import wait_until

RECIPE = cli.ROOT / "examples/kubernetes.yaml"
JOB = """
import time, torch, torch.distributed as dist, commlens

dist.init_process_group("gloo")
while True:
    time.sleep(0.01 + 0.1 * dist.get_rank())
    dist.all_reduce(torch.ones(100))
    commlens.step()
"""


def start_pod(host, kind, node, changes, **env):
    """As the kubelet does, it fills in the variables from the pod's fields, and expands them."""
    [workload] = (each for each in yaml.safe_load_all(RECIPE.read_text()) if each["kind"] == kind)
    [container] = workload["spec"]["template"]["spec"]["containers"]
    fields = {"spec.nodeName": node, "status.podIP": host.address}
    for each in container["env"]:
        env[each["name"]] = fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
    command = "\n".join([*container["command"], *container.get("args", [])])
    for given, ours in changes.items():
        command = command.replace(given, str(ours))
    command = re.sub(r"\$\((\w+)\)", lambda found: str(env[found[1]]), command)
    path = f"{Path(cli.COMMLENS).parent}:{cli.environment(None)['PATH']}"
    return host.start("env", f"PATH={path}", *command.split("\n"), env=env)


def test_findings_and_metrics_name_the_node_as_well_as_the_pod(hook_built, tmp_path):
    records = tmp_path / "records"
    changes = {
        "/records/train": records,
        "train.py": cli.write_script(tmp_path / "train.py", JOB),
        "--nproc-per-node=8": "--nproc-per-node=1",
    }
    with cluster(3, tmp_path) as (*pods, watcher):
        with (tmp_path / "hosts").open("a") as names:
            for index, pod in enumerate(pods):
                names.write(f"{pod.address} train-{index} train-{index}.train\n")
        for index, pod in enumerate(pods):
            pod.run("hostname", f"train-{index}")
            start_pod(pod, "Job", f"gpu-{index}.example", changes, JOB_COMPLETION_INDEX=index)
        start_pod(watcher, "Deployment", "cpu-0.example", changes)

        def has_metric(name):
            request = f"exec 3<>/dev/tcp/{watcher.address}/9400; printf 'GET / HTTP/1.0\\n\\n' >&3"
            served = pods[0].run("bash", "-ec", f"{request}; cat <&3", status=None).stdout
            return f'commlens_{name}{{host="train-1",node="gpu-1.example"}}' in served

        wait_until(lambda: has_metric("host_slowdown_cost_seconds"), 180)
        assert "rank 1 (train-1@gpu-1.example)" in repr(commlens.load(records).report())
        pods[1].kill()
        wait_until(lambda: has_metric("host_at_fault"), 120)
        assert "on train-1@gpu-1.example" in cli.commlens_cli("check", records, status=1).stdout
        assert cli.commlens_cli("check", records, "--hosts", status=1).stdout == "gpu-1.example\n"

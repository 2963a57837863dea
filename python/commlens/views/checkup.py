"""What `doctor` found, for the terminal."""

from commlens.tables.checkup import Checkup, Machine
from commlens.views.text import printable
from commlens.wording import plural


def checkup_text(checkup: Checkup) -> str:
    names = [" ".join(filter(None, (each.backend, each.name))) for each in checkup.checks]
    width = max(map(len, names))
    rows = [
        f"{each.status:7}  {name:{width}}  {each.detail}"
        for each, name in zip(checkup.checks, names, strict=True)
    ]
    lines = [_verdict(checkup), "", *_machine_lines(checkup.machine), "", *rows]
    return "\n".join(map(printable, lines))


def _verdict(checkup: Checkup) -> str:
    if failed := sum(each.status == "failed" for each in checkup.checks):
        hint = "`commlens doctor --json` has what a bug report needs"
        return f"{plural(failed, 'check')} failed. {hint}."
    tried = dict.fromkeys(e.backend for e in checkup.checks if e.backend and e.status == "passed")
    return f"commlens works here on {', '.join(tried)}." if tried else "No backend could be tried."


def _machine_lines(machine: Machine) -> list[str]:
    kinds = ", ".join(dict.fromkeys(machine.gpus))
    built_for = f"CUDA {machine.cuda}" if machine.cuda else machine.rocm and f"ROCm {machine.rocm}"
    facts = {
        "commlens": f"{machine.commlens}, on Python {machine.python} and {machine.platform}",
        "torch": machine.torch and f"{machine.torch}, for {built_for or 'the CPU'}",
        "NCCL": machine.nccl,
        "driver": machine.driver,
        "GPUs": kinds and f"{len(machine.gpus)} ({kinds})",
        "compiler": machine.compiler,
        "build": machine.build,
        "settings": " ".join(f"{name}={value}" for name, value in machine.environment.items()),
    }
    return [f"{name:9} {value or 'none'}" for name, value in facts.items()]

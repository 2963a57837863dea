"""The names that inference engines give each forward pass in a trace, and the kinds they tell."""

import re

PREFIXES = ("step[", "execute_")

# build_step_span_name, in SGLang's profile_utils.py: "step[EXTEND bs=2 toks=64]".
_SGLANG = re.compile(r"step\[([A-Za-z]\w{0,30})[\s\]]")
# annotate_profile, in vLLM's gpu_worker.py, counts the requests that are in their prompt and those
# that are past it: "execute_context_1(888)_generation_0(0)", or once "execute_new_1_cached_0".
_VLLM = re.compile(
    r"execute_(?:\d+_)?(?:context|new)_(\d{1,9})(?:\([^)]*\))?_(?:generation|cached)_(\d{1,9})"
)


def kind_of_pass(name: str) -> str | None:
    """Returns None unless the name is an engine's for a forward pass."""
    if found := _SGLANG.match(name):
        return "prefill" if found[1] == "EXTEND" else found[1].lower()
    if found := _VLLM.match(name):
        prompts, others = map(int, found.groups())
        return (
            "mixed"
            if prompts and others
            else "prefill"
            if prompts
            else "decode"
            if others
            else None
        )
    return None

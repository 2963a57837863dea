"""Compares results that should be alike."""


def differences(one, other, tolerance, path=""):
    """Between two JSON values. `tolerance(path)` is the relative one for the number there."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        pairs = [(one[key], other[key], f"{path}.{key}") for key in one]
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        pairs = [(*pair, f"{path}[{n}]") for n, pair in enumerate(zip(one, other, strict=True))]
    elif isinstance(one, float) and isinstance(other, float):
        alike = abs(one - other) <= tolerance(path) * max(abs(one), abs(other)) + 1e-9
        return [] if alike else [(path, one, other)]
    else:
        return [] if one == other else [(path, one, other)]
    return [each for *pair, where in pairs for each in differences(*pair, tolerance, where)]

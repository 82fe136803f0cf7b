"""A pytest plugin that keeps, of a backend's tests, those that run on its real device."""


def pytest_collection_modifyitems(items):
    items[:] = filter(needs_hardware, items)


def needs_hardware(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    reasons = [mark.kwargs.get("reason") for mark in item.iter_markers("skipif")]
    return parameters.get("device") in ("gpu", "npu") or "needs a GPU" in reasons or "needs an NPU" in reasons

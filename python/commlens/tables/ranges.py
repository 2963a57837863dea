"""What the names of torch's ranges mean. csrc/process/ranges.cpp has the same names."""

OPTIMIZER = "Optimizer.step#"
LOADER = "enumerate(DataLoader)#"
FORWARD = ("DistributedDataParallel.forward", "FSDP::root_pre_forward")
COLLECTION = "Python garbage collection"
# csrc/process/modules.cpp makes these, around an FSDP2 module's own work.
MODULE_PASS = r"^FSDP::(?:forward|backward) \((.*)\)$"

"""What the names of torch's ranges mean. csrc/process/ranges.cpp has the same names."""

OPTIMIZER = "Optimizer.step#"
LOADER = "enumerate(DataLoader)#"
FORWARD = ("DistributedDataParallel.forward", "FSDP::root_pre_forward")

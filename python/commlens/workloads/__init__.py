"""`bench` and `replay`: the parts that communicate themselves."""

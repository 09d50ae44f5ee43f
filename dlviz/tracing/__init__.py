"""Records a run: of torch's loader, of ours, and of the GPU."""

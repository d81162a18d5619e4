"""What each kind of device is good at: its precision, its costs, its products and kernels."""

"""What runs on the device, each job in processes of its own. Jobs need only torch and NumPy."""

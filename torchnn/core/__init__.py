"""What every op stands on: kernels and their routes, the Function base, and argument checks."""

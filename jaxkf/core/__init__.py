"""What both halves share: Gaussians, small-matrix algebra, precision and status."""

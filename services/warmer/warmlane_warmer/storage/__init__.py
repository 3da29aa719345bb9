"""What the warmer keeps on disk: learned prefixes and their snapshots."""

"""Replicas on Ray Serve. Ray is imported only here, and only for `--replicas`."""

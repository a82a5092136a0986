"""Observers of requests' events: Prometheus metrics, and the live view's timeline. No torch.

Start at `metrics.py`. The events are those of `Observer`, in `frontend/request_state.py`.
"""

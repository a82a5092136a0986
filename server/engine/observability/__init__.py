"""Observers of requests' events: Prometheus metrics, the live view's timeline, and traces. No torch.

Start at `metrics.py`. The events are those of `Observer`, in `frontend/request_state.py`.
"""

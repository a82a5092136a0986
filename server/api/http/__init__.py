"""What every route needs: the listener, TLS, middleware, keys, bodies, errors and the request log.

It knows no protocol and no model. Start at middleware.py, which every request passes.
"""

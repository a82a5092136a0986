"""Text in and numbers out, for a model that embeds or scores.

Start with jobs.py, which says what each kind of request asks of the model. processors.py takes one to the core.
"""

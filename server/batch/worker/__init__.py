"""What a server does for the batches in its store. The routes only write there, so any server can do the work.

Start at worker.py. It hands each batch to validation.py, dispatcher.py or closing.py, by its status.
"""

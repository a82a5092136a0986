"""`headway run-batch`: a file of requests in, a file of results out.

Start at job.py. lines.py has the format of both files, and local.py and remote.py are what answers a line.
"""

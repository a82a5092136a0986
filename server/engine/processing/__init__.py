"""Text in and out, for both engines: tokenizing, chat templates, detokenizing and stop strings.

Start at `input_processor.py` for the way in, and `output_processor.py` for the way out.
"""

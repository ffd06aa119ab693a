"""Cases for the Paddle reader, and the means to have real Paddle save and run them.

The tables import no Paddle. Only `record`, `programs` and `networks` do, and they run in Paddle's own interpreters.
"""

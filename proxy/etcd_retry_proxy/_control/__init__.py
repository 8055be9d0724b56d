"""The control socket, for the commands that change the running proxy or reveal keys.

To add a command, write its handler in `commands.py`, and a file in `_cli` that calls `_cli.control.ask`.
"""

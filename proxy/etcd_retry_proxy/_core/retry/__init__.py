"""May this be sent again, and what may the caller be told?"""

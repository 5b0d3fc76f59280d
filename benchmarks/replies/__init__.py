"""What a bot says in scripted rooms, judged by program."""

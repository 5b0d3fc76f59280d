"""Finding text: the search of all conversations, and the recall index of one."""

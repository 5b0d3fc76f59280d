"""Reading a Hugging Face checkpoint's files, without torch, for every back end."""

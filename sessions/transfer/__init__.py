"""Moving conversations in and out: import, export and backup."""

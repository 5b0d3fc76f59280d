"""The models that the service offers: their names, their loads and their unloads."""

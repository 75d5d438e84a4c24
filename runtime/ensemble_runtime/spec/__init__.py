"""The EnsembleService resource: its fields, how it is read and checked, and the pods it implies."""

"""Loading and running models. The only package that imports a framework, and it does so lazily."""

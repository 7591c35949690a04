"""Import the class that environment.name names, and run it in processes that can be killed."""

"""Write one self-contained HTML page about runs, or about results of `bench`."""

"""From a command to a process for each device, with its stages built."""

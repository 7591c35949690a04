"""What the trainer and the engines share about a model: files, tokens and weight names."""

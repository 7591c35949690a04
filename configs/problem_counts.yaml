# How many problems each pinned hash stands for. `check` holds a log's train_samples and eval_samples to these.
70204bea9de0709d0de7b357eaa5fd4536bb909746aba29005a8025b6a46dcfe: 900 # tiny
36f020de6f05c276db430f55e9cfe91fd9cd6531af206af58ae13c86bc787ee1: 128
95a01e3a8640858e3ef1480e1dd19131bc505072ff620eee39d4cc6f1a41fe99: 7473 # gsm8k
8662ea4e60dca57158503e564255d666d54e8e46d32d442b6314c3d530d69b27: 1319

"""Servers start together, which hides their imports, and then take turns on the card.

A worker and the benchmark speak through files in the folder that FOLDER names.
"""

FOLDER, OWNER = "GRAFT_BENCH_FOLDER", "GRAFT_BENCH_PID"
WAITING, GO, CARD = "waiting", "go", "card.json"

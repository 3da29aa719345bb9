"""llama.cpp, behind plain Python types. Each native handle has one owner here."""

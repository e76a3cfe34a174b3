"""Turns demos and video into shards: reads sources, cuts them into windows, encodes them and stores them."""

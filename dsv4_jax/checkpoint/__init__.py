"""Turns safetensors, converted folders or a seed into packed parameters on the devices."""

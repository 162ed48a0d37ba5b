"""Models, results and skills in safetensors files."""

"""The model store: resolves a model's name to a GGUF file on disk.

reference   parses a path, `owner/repo:QUANT` or `name:QUANT` into a ModelReference
catalog     reads the built-in and the user's models.toml
fetch       returns the stored file, or downloads, converts and quantizes it
directory   the layout on disk, with its lock and atomic writes
hub         lists and downloads the files of a Hugging Face repository
tags        selects a repository's GGUF files by tag
convert     converts a safetensors checkpoint to GGUF
drafts      finds a stored draft model for a target that is not in the catalog
inventory   lists and removes stored models
"""

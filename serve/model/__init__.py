"""The model card, preprocessing and postprocessing."""

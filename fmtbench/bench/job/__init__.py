"""The training job that a run times: its transform, and the user's loader and step."""

"""The Gradio demo. Only `page`, `controls` and `server` import Gradio.

`SessionManager` owns every `Run`, and each run owns its state. The page stores only its upload and settings.
templates/panel.js sends requests to `api`, polls for the state, and displays the HTML that `views` renders.
"""

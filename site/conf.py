"""Sphinx's settings. tools/build_site.py puts the manual and the lessons beside this file."""

project = html_title = "dlviz"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

default_role = "code"
autodoc_typehints = "none"
myst_heading_anchors = 3

nb_execution_mode = "off"
nb_merge_streams = True
nb_code_prompt_show = "Predict first, then show the answer"
nb_code_prompt_hide = "Hide the answer"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False

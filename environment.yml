# For conda and for Binder. pyproject.toml has the same list for pip, and a test keeps the two alike.
name: dlviz
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - numpy>=1.26
  - cloudpickle>=3
  - matplotlib-base>=3.8
  - pillow>=10
  - psutil>=5.9
  - scikit-image>=0.22
  - tqdm>=4.60
  - anywidget>=0.9
  - ipywidgets>=7.7
  - jupyterlab>=4.2
  - pandas>=2
  - papermill>=2.6
  - scikit-learn>=1.4
  - hatchling>=1.27
  - pip

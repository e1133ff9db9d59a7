# From the repository's root: conda env create -f environment.yml && conda activate agentfault
name: agentfault
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - filelock>=3.15
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - numpy>=2
  - pandas>=2.2
  - platformdirs>=4
  - plotly>=6
  - pyarrow>=17
  - pytorch>=2.13
  - scipy>=1.13
  - tqdm>=4.66
  - pip
  - pip:
      # The package itself, with the releases of Inspect and transformers that it is held to.
      - -e .

# The conda route, which also serves Windows and Binder (binder/environment.yml links here):
#   conda env create -f environment.yml && conda activate labkit && pip install --no-deps . && labkit lab
# For an NVIDIA GPU, write pytorch-gpu in place of pytorch-cpu.
name: labkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12 # repo2docker reads a range as no version at all
  - pytorch-cpu=2.13.0
  - numpy>=1.26
  - psutil>=5.9
  - tqdm>=4.60
  - filelock>=3.12
  - ipython>=7.34
  - ipykernel>=6.17
  - ipywidgets>=8
  - plotly>=6
  - jinja2>=3.1
  - pygments>=2.15
  - python-igraph>=0.11
  - nbformat>=5.7
  - nbclient>=0.8
  - nbconvert-core>=7.10
  - beautifulsoup4>=4.12
  - markdown-it-py>=3
  - cloudpickle>=3
  - pillow>=10
  - huggingface_hub>=0.34
  - safetensors>=0.4
  - tokenizers>=0.20,<1
  - memory_profiler>=0.61
  - setuptools>=68
  - jupyterlab>=4.2
  - pytest>=8
  - nbval>=0.11
  - hypothesis>=6.100
  - pip

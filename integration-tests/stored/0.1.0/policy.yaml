version: 1
dtype: fp16
keep_fp32:
- '0'

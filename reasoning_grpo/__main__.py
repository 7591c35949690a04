from reasoning_grpo.cli import main

if __name__ == "__main__":
    main()
